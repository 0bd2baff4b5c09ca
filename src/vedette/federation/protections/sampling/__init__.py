"""Keeps the difference of two secure sums from isolating a site that has left or joined.

Once the sites change, each site sums a secret sample of its rows, which differs for each set of
sites. A difference then has omitted rows of every site, and repeating a sum averages nothing out.
"""
