# A generated corpus about invented things.
source: demo
