#!lua flags=allow-oom
-- Takes a half-done move out of the outbox.
--
-- In:  its ending's id, and a name to set it aside under if it was not delivered (or empty)

local id, name = ARGV[1], ARGV[2]

local ending = redis.call('HGET', K.endings, id)
if ending and name ~= '' then redis.call('HSET', K.damaged, name, ending) end
redis.call('ZREM', K.outbox, id)
redis.call('HDEL', K.endings, id)
