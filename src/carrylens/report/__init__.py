"""Charts and the HTML page, from stored tables alone. No torch."""
