#!lua flags=allow-oom
-- Records a running job's progress.
--
-- In:  id, token, data
-- Out: whether the token holds the lock

local id, token, data = ARGV[1], ARGV[2], ARGV[3]

local job = Records.load(id)
if not job or job.state ~= State.ACTIVE or job.token ~= token then return false end
redis.call('HSET', K.progress, id, data)
Notifications.changed({job})
Notifications.tell_watchers()
return true
