"""The interpreter that reads rows of J, or signed sums of them, out of a program.

`program` records the reverse pass, `plan` finds its batch with the `rules` and
`labels`, `dealing` puts the points into buckets, `rows` runs the pass, and `cost`
counts its memory and work. `blocks` finds those of a metric by the same rules.
"""
