"""The generators, each of which turns a mel spectrogram and a pitch curve into a waveform."""
