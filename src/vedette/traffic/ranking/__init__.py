"""What sites learn from each other's verdicts, and each site's choice of whether to use it.

    labeled findings -> votes by pattern -> secure sum -> the site's ranker -> replay -> adoption

docs/concepts/shared-ranking.md states the bounds.
"""
