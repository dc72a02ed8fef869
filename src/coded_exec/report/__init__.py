"""Tables and plots of records, for the command line. Nothing here needs Ray.

Start at `page`, which fills page.html for `coded-exec report`. It draws on `groups` (like jobs and their figures),
`standings` (who straggles), `timeline` and `plots`. `sweep` is the table that `coded-exec run` prints, and
`plan_plot` is the plot of `coded-exec plan`.
"""
