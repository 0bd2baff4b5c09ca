"""A standing federation: a networked run on a schedule, over connections that stay open.

coordinator   StandingCoordinator ─ SiteSessions ─ Link      a cycle runs on `CycleConnections`
                                                    ║
site          StandingSite ─────────────────────── Link      a cycle runs on a `CycleChannel`

Each end keeps its cycles and its current model in a `CycleStore`.
"""
