"""Reading the lines and tables of a photographed page, and writing them to a spreadsheet."""
