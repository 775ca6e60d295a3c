#!lua flags=no-writes
-- Looks for a live worker of an earlier format.
--
-- Out: its id and its heartbeat, "seen_at info"; or nil

if queue.format ~= '1' and queue.format ~= '2' then return false end
local worker = redis.call('ZRANGEBYSCORE', K.workers, '(' .. NOW, '+inf', 'LIMIT', '0', '1')[1]
return worker and {worker, redis.call('HGET', K.badges, worker) or '0 {}'} or false
