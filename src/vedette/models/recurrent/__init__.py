"""The LSTM and GRU detectors of the dual-engine paper."""
