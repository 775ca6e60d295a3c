#!lua flags=allow-oom
-- Records a running job's progress.
--
-- In:  id, token, data
-- Out: 1, or 0 if the token doesn't hold the lock

--#include record
--#include signals

local id, token, data = ARGV[1], ARGV[2], ARGV[3]

local job = parse(id, redis.call('HGET', K.jobs, id))
if not job or job.state ~= ACTIVE or job.holder ~= token then return 0 end
redis.call('HSET', K.progress, id, data)
announce({id})
return 1
