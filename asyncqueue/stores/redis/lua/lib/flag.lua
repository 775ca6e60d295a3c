-- Flags are letters in a job's record. Each says that another key has more about the job, so a job
-- without flags costs no look-up. decoding.py knows some of them too.

-- Someone wants to hear of its every change.
Flag.WATCHED = 'W'
-- Someone wants to hear of its end.
Flag.AWAITED = 'A'
-- It expires unless it starts; see expiry.lua.
Flag.EXPIRING = 'E'
-- It is listed in K.scheduled_by_priority; see scheduled.lua.
Flag.RANKED = 'P'
-- Its lock counts against no limit; see locks.lua.
Flag.IN_BATCH = 'R'
-- It is on its way to a queue in another slot; see moves.lua.
Flag.MOVING = 'M'

-- It is scheduled until its key, its sequence or its id is free; see lines.lua.
Flag.BEHIND_KEY = 'B'
Flag.BEHIND_SEQUENCE = 'T'
Flag.BEHIND_ID = 'I'
-- A pattern for any of those three.
Flag.BEHIND = '[BTI]'

-- These come with a value; see details.lua.
-- Its place under a key or in a sequence; see lines.lua.
Flag.PLACE = 'K'
-- What it waits for while it is suspended; see suspension.lua.
Flag.SUSPENDED = 'S'
Flag.CALLBACKS = 'F'
Flag.JOURNAL = 'J'
Flag.OWNER = 'O'
-- The id of the job that superseded it.
Flag.SUCCESSOR = 'N'
Flag.WITH_DETAILS = 'KSFJON'

function Flag.has(job, flag)
  return string.find(job.flags, flag) ~= nil
end

-- Returns whether the flag is new.
function Flag.add(job, flag)
  if Flag.has(job, flag) then return false end
  job.flags = job.flags .. flag
  return true
end

-- Returns whether the job had the flag.
function Flag.drop(job, flag)
  if job.flags == '' then return false end
  local flags, dropped = string.gsub(job.flags, flag, '')
  job.flags = flags
  return dropped > 0
end
