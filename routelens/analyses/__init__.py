"""One file for each analysis, with its measure, table, figure and sentence. `runner.analyze` feeds them all."""
