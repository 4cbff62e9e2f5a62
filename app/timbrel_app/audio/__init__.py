"""Audio playback, recording and decoding."""
