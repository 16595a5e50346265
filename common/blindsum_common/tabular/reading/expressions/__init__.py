"""The SQL expressions of a job's `[data]`.

`parsing` turns an expression into steps for a stack machine, `kinds` checks that each step gets
what it can work on, and `operations` runs the steps on NumPy arrays. `program` holds all of a job's
expressions, and `reader` runs them on a table's cells.

Under differential privacy no row may cause an error or a delay. So every step runs on every row,
with no branch that is skipped, on numbers and texts of a fixed size, and gives NULL where it has
no answer.
"""
