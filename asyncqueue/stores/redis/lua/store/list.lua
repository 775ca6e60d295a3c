#!lua flags=allow-oom
-- Adds a name to some of the store's lists.
--
-- In:  the name, then each list that it belongs in

local LISTS = {queues = K.queues, callbacks = K.queues_with_callbacks, registers = K.register_names}

local refusal = Format.refusal()
if refusal then return refusal end
for at = 2, #ARGV do redis.call('SADD', LISTS[ARGV[at]], ARGV[1]) end
return true
