#!lua flags=allow-oom
-- Sets the note and the count of attempts of locked jobs.
--
-- In:  id, token, note, attempts, id...
-- Out: for each, whether its token holds the lock

local applied = {}
for at = 1, #ARGV, 4 do
  local id, token, note, attempts = unpack(ARGV, at, at + 3)
  local job = Records.load(id)
  local is_held = job ~= nil and job.state == State.ACTIVE and job.token == token
  if is_held then
    job.note, job.attempts = note, attempts
    Records.save({job})
  end
  applied[#applied + 1] = is_held
end
return applied
