"""The row sketch Y = SJ, from one reverse pass.

`program` records the pass, `plan` finds its batch with the `rules` and `labels`,
`dealing` draws S, `rows` runs the pass, and `sketch` is the public face. `cost`
chooses a rank, and `kernel` makes a preconditioner of the sketch.
"""
