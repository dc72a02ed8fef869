"""Work on data that stays on the workers: products and sums, and where their data comes from."""
