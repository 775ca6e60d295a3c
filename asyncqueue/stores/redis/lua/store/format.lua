#!lua flags=no-writes
-- Refuses a store that holds queues in another format. An empty store passes.

local refusal = Format.refusal()
if refusal and redis.call('EXISTS', K.format, K.old_queues) > 0 then return refusal end
return true
