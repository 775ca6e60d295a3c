-- Every script on a queue goes on here, and reads what all of them need to know of it.
--
--   exists    a job, a worker or a setting has brought the queue into being
--   uses      the features that it has needed so far; see lib/features.lua
--   paused    it is paused until further notice
--   deadline  time alone changes nothing before this; see lib/deadline.lua

local queue
do
  local format, uses, paused, deadline =
    unpack(redis.call('HMGET', K.meta, 'format', 'uses', 'paused', 'deadline'))
  if format and format ~= Build.FORMAT then return redis.error_reply('QUEUEFORMAT ' .. format) end
  -- A script that was built without the code for some feature must not meet a job that has it.
  if WITH.tailored and uses ~= Build.FEATURES then return redis.error_reply('QUEUEUSES') end
  queue = {
    exists = format ~= false, uses = uses, paused = paused, deadline = tonumber(deadline) or 0,
  }
end
