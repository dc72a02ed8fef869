"""Tables and plots of records, for the command line. Nothing here needs Ray.

Start at `page`, which fills page.html for `coded-exec report`. It draws on `groups` (like jobs and their figures),
`standings` (who straggles), `story` (the opening lines and the events), `spares`, `timeline` and `plots`. `live` is the
view of `coded-exec watch`, `sweep` the table of `coded-exec run`, and `plan_plot` the plot of `coded-exec plan`.
"""
