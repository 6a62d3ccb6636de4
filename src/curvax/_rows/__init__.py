"""The interpreter that reads rows of J, or signed sums of them, out of a program.

1. `recording` turns the reverse pass into a `program`.
2. `following` finds its batch, with the `rules` and `labels`. `cuts` takes out what
   would spoil that, by `restricting` the program. The result is a `plan`.
3. `dealing` puts the points into buckets.
4. `rows` computes each bucket's row, by `running` the plan and its `sums`.

`cost` counts a plan's memory and work, and `report` says why it is slow. `blocks` finds
those of a metric by the same rules.
"""
