"""Scoring of a cohort's predictions against masks or points, with bootstrap confidence intervals."""
