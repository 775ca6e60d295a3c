#!lua flags=no-writes
-- Reads the store's format.
--
-- Out: the current format, the oldest one whose code may work on the store

local current, oldest = Format.read()
return {current, oldest}
