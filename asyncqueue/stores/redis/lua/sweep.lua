#!lua flags=allow-oom
-- Deletes a batch of stale bookkeeping, when there was too much of it for prune.lua.
--
-- Out: whether there may be more

return Upkeep.sweep()
