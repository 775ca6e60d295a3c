#!lua flags=allow-oom
-- Reads pages as read_journal.lua does, and flags their unfinished jobs as watched.

local pages, journals = Reading.pages(ARGV)
for _, journal in pairs(journals) do
  local job = journal.job
  if not (job.is_lost or State.is_final(job.state)) and Flag.add(job, Flag.WATCHED) then
    Records.save({job})
  end
end
return {now, pages}
