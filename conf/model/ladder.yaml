# One dial: the sweep chooses the width, and the other sizes follow from it.
hidden: null
