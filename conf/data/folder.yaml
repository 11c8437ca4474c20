# Documents under data.path.
source: folder
