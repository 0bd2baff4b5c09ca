"""Secure aggregation (Bonawitz et al., CCS 2017): the coordinator learns only sums over sites.

    offer_keys      each site makes two key pairs, used for this one sum, and signs them
    share_secrets   it splits its mask key and a seed among the others, encrypted for each
    (the request)   it replies with a self mask added, and a pairwise mask for each other site
    unmask          it reveals its share of each responding site's seed, or else of that site's key

This is the paper's protocol for a coordinator that is honest but curious.
"""
