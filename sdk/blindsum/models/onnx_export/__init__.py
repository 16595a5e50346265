"""Writing a table model, with all its preprocessing, as an ONNX graph.

`graph` records arithmetic as ONNX nodes. `inputs` chooses a type for each column, `cells` reads
those inputs, `expressions` and `dates` compute the job's `[data]`, and `model` adds the network.
Each follows the NumPy code by which `predict` works, and the tests compare the two.

ONNX cannot change a text's letters or take it apart. It can only test a text against a regular
expression, so `patterns` spells out the ways in which a cell may be written. A rare spelling that
`predict` might understand, and the patterns do not, makes its row unreadable and its outputs NaN.
"""
