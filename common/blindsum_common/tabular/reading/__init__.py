"""Reading a table's cells as a job describes them.

Each cell is read from its own text, the table's settled form and the job alone. Under differential
privacy one row must not cause an error or change how another is read, so nothing here guesses.
"""
