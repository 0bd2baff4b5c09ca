"""Summaries of a site's rows leave it masked, or else without cells of under 5 rows.

    (the request)      each site computes its summary, retains it, and sends a few figures of it
    sum_occupancy      by secure sum: which blocks of cells any site fills
    sum_summary        by secure sum: the cells of those blocks

A masked reply cannot be validated, so the coordinator checks the sum against the figures. If that
fails, or under three sites reply, it repeats the request, and each site suppresses its small cells.
"""
