"""Add a directory to the user's PATH or remove it. NSIS cannot do this safely, because it truncates long strings.

Usage: edit_path.py add|remove DIRECTORY
"""

import sys
import winreg

assert sys.platform == "win32"

action, directory = sys.argv[1:]
with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
    try:
        path_value, value_type = winreg.QueryValueEx(key, "Path")
    except FileNotFoundError:
        path_value = ""
        value_type = winreg.REG_EXPAND_SZ
    entries = [entry for entry in path_value.split(";") if entry and entry.casefold() != directory.casefold()]
    if action == "add":
        entries.append(directory)
    winreg.SetValueEx(key, "Path", 0, value_type, ";".join(entries))
