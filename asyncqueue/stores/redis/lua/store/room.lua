#!lua
-- Does nothing. With no flag above, a full server refuses it.

return true
