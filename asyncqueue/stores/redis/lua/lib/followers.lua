-- K.followers maps a job's id to its followers, with NUL between them.

-- Returns the state, the latest error's line and the result that a finished job's ending has.
local function how_it_ended(job)
  if job.state == State.COMPLETED then
    return 'completed', nil, job.result or redis.call('HGET', K.results, job.id)
  end
  return job.state == State.FAILED and 'failed' or 'cancelled', Errors.latest(job.id)
end

-- Posts an ending to each follower of these jobs. They have finished, unless `gone` says otherwise.
function Followers.notify(jobs, gone)
  local followed, ids, endings = {}, {}, {}
  for _, job in ipairs(jobs) do
    if job.marks ~= '' and Mark.has(job, Mark.FOLLOWED) then
      followed[#followed + 1], ids[#ids + 1] = job, job.id
    end
  end
  if not ids[1] then return end
  for i, followers in ipairs(redis.call('HMGET', K.followers, unpack(ids))) do
    local state, error_line, result = gone, nil, nil
    if not gone then state, error_line, result = how_it_ended(followed[i]) end
    for _, follower in ipairs(Util.split(followers or '')) do
      endings[#endings + 1] = Outbox.ending(follower, ids[i], state, error_line, result)
    end
  end
  Outbox.post(endings)
end

function Followers.add(id, follower)
  local job = Records.load(id)
  if not job then return Outbox.post({Outbox.ending(follower, id, 'deleted')}) end
  if Mark.add(job, Mark.FOLLOWED) then
    Records.save({job})
    redis.call('HSET', K.followers, id, follower)
  else
    local followers = redis.call('HGET', K.followers, id) or ''
    if not string.find('\0' .. followers .. '\0', '\0' .. follower .. '\0', 1, true) then
      redis.call('HSET', K.followers, id, followers .. '\0' .. follower)
    end
  end
  if State.is_final(job.state) then
    Outbox.post({Outbox.ending(follower, id, how_it_ended(job))})
  end
end
