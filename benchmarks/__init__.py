"""`make bench`. docs/performance.md has the main figures, and docs/reports/benchmarks.md the rest."""
