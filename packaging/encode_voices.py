"""Cache the built-in voices' codes. Run this after changing a clip or the starter's content-style tokenizer."""

import json

from timbrel import Engine
from timbrel.library.voices import list_built_in_voices
from timbrel.tasks.reference_audio import load_voice_audio


def main() -> None:
    model = Engine("starter", "cpu", "float32").model
    for voice in list_built_in_voices():
        codes = model.encoder.encode_speech(load_voice_audio(model, voice))
        voice.codes_path.write_text(json.dumps({model.encoder.fingerprint: codes}) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
