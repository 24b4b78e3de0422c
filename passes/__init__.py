"""IR-to-IR passes, from a graph of operators to tile programs with layouts."""
