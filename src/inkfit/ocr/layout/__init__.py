"""Layout analysis: from a page's pixels to the crops of its lines and table cells."""
