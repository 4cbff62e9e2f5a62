"""The configs of the published Vevo2 and its Whisper, limited to the keys that Timbrel reads."""

from timbrel.library.catalog.vevo2 import AR_DIRECTORY, FLOW_DIRECTORY, VOCODER_DIRECTORY
from timbrel.utils.files import JsonObject

_STFT_CONFIG = {"sample_rate": 24_000, "hop_size": 480, "n_fft": 1920, "win_size": 1920}
_COCO_CONFIG = {
    "codebook_dim": 8,
    "hidden_size": 1024,
    "whisper_dim": 1024,
    "chromagram_dim": 24,
    "encoder": {"vocos_dim": 384, "vocos_intermediate_dim": 2048, "vocos_num_layers": 12},
}

VEVO2_CONFIGS: dict[str, JsonObject] = {
    f"{AR_DIRECTORY}/config.json": {
        "model_type": "qwen2",
        "vocab_size": 168_565,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    f"{AR_DIRECTORY}/generation_config.json": {"repetition_penalty": 1.1},
    f"{AR_DIRECTORY}/amphion_config.json": {
        "model": {"coco_style": _COCO_CONFIG | {"downsample_rate": 8, "codebook_size": 512}}
    },
    f"{FLOW_DIRECTORY}/config.json": {
        "preprocess": _STFT_CONFIG,
        "model": {
            "flow_matching_transformer": {
                "mel_dim": 128,
                "hidden_size": 1024,
                "num_layers": 16,
                "num_heads": 16,
                "cond_codebook_size": 16_384,
                "cond_scale_factor": 4,
                "sigma": 1e-5,
            },
            "coco": _COCO_CONFIG | {"downsample_rate": 4, "codebook_size": 16_384},
        },
    },
    f"{VOCODER_DIRECTORY}/config.json": {
        "preprocess": _STFT_CONFIG | {"num_mels": 128, "fmin": 0, "fmax": 12_000, "mel_mean": -4.92, "mel_var": 8.14},
        "model": {
            "vocos": {
                "input_channels": 128,
                "dim": 1024,
                "intermediate_dim": 4096,
                "num_layers": 30,
                "n_fft": 1920,
                "hop_size": 480,
            }
        },
    },
    "whisper/config.json": {
        "model_type": "whisper",
        "d_model": 1024,
        "num_mel_bins": 80,
        "max_source_positions": 1500,
        "encoder_layers": 24,
        "encoder_attention_heads": 16,
        "encoder_ffn_dim": 4096,
        "vocab_size": 51_865,
        "max_target_positions": 448,
        "decoder_layers": 24,
        "decoder_attention_heads": 16,
        "decoder_ffn_dim": 4096,
    },
}
