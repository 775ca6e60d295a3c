-- Reading jobs for Python. decoding.py's `Found` names the parts.

-- Returns the job's parts, the job if its record is readable, and about how many bytes the parts
-- take. `depth` is 'head', 'result' or 'bodies'.
function Reading.job(id, depth)
  local record = redis.call('HGET', K.jobs, id)
  if not record then return false, nil, 0 end
  local job = Records.parse(id, record)
  local errors = depth == 'bodies' and redis.call('HGET', K.errors, id)
  if depth ~= 'bodies' then errors = Errors.latest(id) end
  local progress = redis.call('HGET', K.progress, id)
  local payload = depth == 'bodies' and redis.call('HGET', K.payloads, id)
  local result = depth ~= 'head' and redis.call('HGET', K.results, id)

  local key, expires_at, suspension, topics = false, false, false, {}
  if job and job.marks ~= '' then
    key = Mark.has(job, Mark.KEYED) and redis.call('HGET', K.job_keys, id)
    expires_at = Mark.has(job, Mark.EXPIRING) and redis.call('ZSCORE', K.expiring, id)
    suspension = Suspension.of(job)
    if suspension then topics = select(2, Suspension.check(job, suspension)) end
  end

  local size = #record + #(errors or '') + #(progress or '') + #(payload or '') + #(result or '')
    + #(suspension or '')
  return {id, record, errors, progress, payload, result, key, expires_at, suspension, topics},
    job, size
end

-- Reads by id, or by the id of a job that another absorbed.
function Reading.job_or_absorber(id, depth)
  local parts, job, size = Reading.job(id, depth)
  local absorber = not parts and Memos.get(Memos.ABSORBED .. id)
  if absorber then return Reading.job(absorber, depth) end
  return parts, job, size
end
