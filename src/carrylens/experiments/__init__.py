"""One file for each question: problems in, a tidy table with a row for each problem out."""
