"""The command line: flags in, one library call, text or JSON out."""
