-- Every script on a queue goes on here, and reads what all of them need to know of it.
--
--   exists    a job, a worker or a setting has brought the queue into being
--   shared    its format is 1, so the code of that format may work on it at any moment
--   uses      the features that it has needed so far; see enrol.lua
--   paused    it is paused until further notice
--   deadline  time alone changes nothing before this; see lib/deadline.lua

local queue
do
  local format, uses, paused, deadline =
    unpack(redis.call('HMGET', K.meta, 'format', 'uses', 'paused', 'deadline'))
  if format and format ~= '2' and format ~= '1' then
    return redis.error_reply('QUEUEFORMAT ' .. format)
  end
  -- A script that was built without the code for some feature must not meet a job that has it.
  if USES.tailored and uses ~= Build.FEATURES then return redis.error_reply('QUEUEUSES') end
  queue = {
    exists = format ~= false, shared = format == '1', uses = uses, paused = paused,
    deadline = format == '2' and tonumber(deadline) or 0,
  }
end
