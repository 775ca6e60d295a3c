#!lua flags=allow-oom
-- Sets the note, the count of attempts or the payload of locked jobs, or drops callbacks of theirs.
--
-- In:  for each: id, token; then note, attempts and the record's payload, each after a '=' or else
--      empty if it stays; the payload again if it is kept apart; and the callbacks to drop
-- Out: for each, whether its token holds the lock

local applied = {}
for at = 1, #ARGV, 7 do
  local id, token, note, attempts, payload, large_payload, spent = unpack(ARGV, at, at + 6)
  local job = Records.load(id)
  local is_held = job ~= nil and job.state == State.ACTIVE and job.token == token
  if is_held then
    if note ~= '' then job.note = string.sub(note, 2) end
    if attempts ~= '' then job.attempts = string.sub(attempts, 2) end
    if payload ~= '' then
      job.body = (string.match(job.body, '^%Z*%z%Z*%z%Z*%z') or '') .. string.sub(payload, 2)
      Records.set_large_payload(job, large_payload)
    end
    if spent ~= '' then Callbacks.drop(job, Util.split(spent)) end
    Records.save({job})
  end
  applied[#applied + 1] = is_held
end
return applied
