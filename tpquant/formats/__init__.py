"""Numbers only: element types, formats, scale grids and rounding. No module here knows a layer or a rank."""
