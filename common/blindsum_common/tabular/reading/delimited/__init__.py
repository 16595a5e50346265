"""Reading CSV, TSV and other delimited text.

`text` decodes a file into pieces of whole lines. `splitting` finds the cells of all a piece's
regular lines at once, and `quoting` cuts each of the others by itself. `table` joins the two.

Arrow's own CSV parser is not used, because there a stray quote or a bare carriage return changes
how other rows are read.
"""
