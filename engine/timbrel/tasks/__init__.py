"""Text to speech, conversion, editing, singing and transcription, for any model family."""
