"""The adapter stack panel, its menus, and the adapter library panel."""
