"""The default model for tables: a blend of a network, trees and a linear model."""
