"""The formulas of both papers, in forms that are stable in float64."""
