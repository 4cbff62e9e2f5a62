"""Formats values for display."""


def format_duration(duration_seconds: float) -> str:
    """Format a duration as M:SS or, from one hour, as H:MM:SS."""
    total_minutes, seconds = divmod(round(duration_seconds), 60)
    if total_minutes < 60:
        return f"{total_minutes}:{seconds:02}"
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"
