-- Marks are letters in a job's record. Each says that some other key has more about the job, so a
-- job without marks costs no look-up. The code of format 1 can't read a record that has any.

-- Someone wants to hear of its every change.
Mark.WATCHED = 'W'
-- Someone wants to hear of its end.
Mark.AWAITED = 'A'
-- It has a key; see keys.lua.
Mark.KEYED = 'K'
-- It is scheduled until the running job of its key ends.
Mark.BEHIND = 'B'
-- It expires unless it starts; see expiry.lua.
Mark.EXPIRING = 'E'
-- It is scheduled until its journal grows; see suspension.lua.
Mark.SUSPENDED = 'S'
-- It is listed in K.scheduled_by_priority; see scheduled.lua.
Mark.RANKED = 'P'
-- Its lock counts against no limit; see locks.lua.
Mark.RIDER = 'R'
Mark.FOLLOWED = 'F'
Mark.JOURNAL = 'J'

function Mark.has(job, mark)
  return string.find(job.marks, mark, 1, true) ~= nil
end

-- Returns whether the mark is new.
function Mark.add(job, mark)
  if Mark.has(job, mark) then return false end
  job.marks = job.marks .. mark
  return true
end

-- Returns whether the job had the mark.
function Mark.drop(job, mark)
  if job.marks == '' then return false end
  local marks, dropped = string.gsub(job.marks, mark, '')
  job.marks = marks
  return dropped > 0
end
